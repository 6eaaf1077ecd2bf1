"""Systems, costs, disturbances and ready-made plants."""
