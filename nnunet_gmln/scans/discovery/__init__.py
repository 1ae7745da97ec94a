"""Finds cases in a folder tree: `roles` reads each path, `grouping` forms cases, `naming` names them."""
