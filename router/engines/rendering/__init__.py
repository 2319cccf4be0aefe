"""What the engines share in turning a request's body into the text that they tokenize."""
