//! long_work
