"""The adapters that come with chatspan. Each is found through its entry point, like anyone's."""
