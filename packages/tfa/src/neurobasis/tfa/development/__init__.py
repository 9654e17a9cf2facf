"""nilearn's ``development_fmri``: a loader, and two analyses that ``python -m`` runs."""
