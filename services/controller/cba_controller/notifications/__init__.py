"""Tells people, through Apprise, when something needs them and when that is over."""
