"""Every format that epochwise stores. No other package knows an old one."""
