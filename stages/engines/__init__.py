"""An engine has two halves: one prepares rows on the CPU actors, the other generates on the engine's actor."""
