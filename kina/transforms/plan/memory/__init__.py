"""Where values live: which copies can go, and how temporaries share an arena."""
