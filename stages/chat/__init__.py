"""From a row's columns to a prompt: chat layouts, placing images, and rendering."""
