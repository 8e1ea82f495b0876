"""Every check of a call's arguments. `call.check_call` applies them all."""
