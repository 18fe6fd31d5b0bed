"""What needs a web server. It takes the extra ``serve``, and only its commands import it."""
