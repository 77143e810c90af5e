"""What the recording shows about an incident: carriers, aliases, and which loss trains what."""
