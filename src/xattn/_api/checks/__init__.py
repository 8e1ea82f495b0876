"""Every check of a call's arguments. `call.prepare` applies them all."""
