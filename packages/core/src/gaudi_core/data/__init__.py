"""From a user's folders, tables and data sets to rows of media with a target. Nothing here decodes media."""
