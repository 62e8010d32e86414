"""An engine has two halves: the CPU half prepares rows, and the other generates."""
