"""The scores of a model on a labelled directory, as text and as a page."""
