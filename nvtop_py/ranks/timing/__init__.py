"""What times a rank: four providers behind one interface."""
