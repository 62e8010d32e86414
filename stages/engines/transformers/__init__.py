"""The engine that runs transformers' own model code under a continuous-batching scheduler."""
