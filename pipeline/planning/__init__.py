"""Works out which rows need doing, and with what resources."""
