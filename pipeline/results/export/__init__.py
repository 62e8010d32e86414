"""`panscan export`: an output's results in other tools' formats. Every format streams."""
