"""Jobs: a function that runs on one gang after another, until it is done or may not try again."""
