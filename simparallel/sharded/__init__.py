"""Arrays that lie on ranks."""
