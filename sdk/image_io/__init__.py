"""Reading and writing image files. One module for each format that needs more than Pillow's defaults."""
