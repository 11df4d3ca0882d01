//! Lists the scenario tests of the core and of each feature.
