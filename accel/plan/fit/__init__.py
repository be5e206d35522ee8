"""Will it fit: the estimate of memory and traffic, and the search for a layout."""
