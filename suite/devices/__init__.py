"""The devices that ranks train on, behind one interface."""
