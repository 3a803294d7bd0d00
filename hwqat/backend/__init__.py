"""Hook specs, discovery of device plugins, and the facade through which hwqat asks them."""
