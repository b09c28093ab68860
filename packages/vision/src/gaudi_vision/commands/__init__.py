"""One module for each command, and the recipes in miniature that check a step."""
