"""Reading what a job has stored: `Results`, and the exports, scores and reports that are made from it."""
