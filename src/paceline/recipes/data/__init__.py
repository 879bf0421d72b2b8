"""Where the recipes' data comes from: the readers of data sets, and the download cache."""
