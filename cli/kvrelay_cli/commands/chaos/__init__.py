"""`kvrelay chaos`: disturbs a local fleet under load, and checks every stream against an undisturbed run."""
