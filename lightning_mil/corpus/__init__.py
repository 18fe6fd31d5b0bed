"""From a table to bags: their instances, groups, splits and features. It knows no Lightning."""
