"""What can be measured on this machine, and the fix for what cannot. Nothing here changes anything."""
