"""The one-class texture classifiers of Grunwald et al. (SPIE 10752, 2018)."""
