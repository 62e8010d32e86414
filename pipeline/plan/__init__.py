"""Works out which rows need doing. It writes only to the index, which can be made again."""
