"""Published models, read into this project's own modules. Each family is a config mapping and a table of names."""
