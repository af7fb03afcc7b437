"""Does the gate catch what goes wrong in the field, and stay quiet otherwise?"""
