"""Published methods that the inspection is compared with."""
