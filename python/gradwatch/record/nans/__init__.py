"""`--nan`: finding the call or node that first made values which are not finite."""
