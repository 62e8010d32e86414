"""The output folder. Only this code writes or deletes there."""
