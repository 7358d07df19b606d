"""The pool loads and unloads a server's models, and divides memory and disk among them."""
