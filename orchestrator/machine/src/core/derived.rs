//! Caches of values that are expensive to derive from the state, such as compiled patterns.
//!
//! A cache is not part of what a log means: two states are equal whatever their caches hold. So a
//! cached value must depend only on things that do not change while the cache lasts.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// One value, computed on first use.
#[derive(Clone)]
pub struct Cached<T>(OnceLock<T>);

impl<T> Cached<T> {
    pub fn get(&self, derive: impl FnOnce() -> T) -> &T {
        self.0.get_or_init(derive)
    }
}

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T> PartialEq for Cached<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> fmt::Debug for Cached<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Cached")
    }
}

/// One value of each type, computed on first use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Derived(Cached<Arc<Mutex<Vec<Value>>>>);

type Value = Arc<dyn Any + Send + Sync>;

impl Derived {
    pub fn get<T: Any + Send + Sync>(&self, derive: impl FnOnce() -> T) -> Arc<T> {
        let values = || self.0.get(Arc::default).lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = values().iter().find_map(|value| value.clone().downcast().ok()) {
            return value;
        }
        let value = Arc::new(derive());
        values().push(value.clone());
        value
    }
}
