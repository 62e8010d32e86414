"""The recipes of the model types from m to z."""

RECIPES = {}
NOT_BUILT = {}
