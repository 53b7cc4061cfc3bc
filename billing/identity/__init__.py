"""Which stored invoice a file means, and how it differs from it. It is judged by the lines themselves."""
