"""`accel rehearse`: runs any script on other backends, and reports what will go wrong there."""
