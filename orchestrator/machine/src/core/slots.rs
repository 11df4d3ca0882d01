//! Features' private state, grouped by lifetime.
//!
//! A feature declares a private type and its [`Lifetime`] with [`slot!`]. The core resets every slot
//! of a lifetime when that lifetime ends, so a fork, a rewind or the end of a turn cannot forget a
//! field. A slot that has not been written is not allocated, and reads as its default.

use std::any::Any;
use std::fmt::Debug;

/// What resets a slot to its default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// Nothing. It survives rewinds, and a fork inherits it.
    Lineage,
    /// A fork. Work in flight belongs here, since it stays with the session that started it.
    Session,
    /// A rewind of the conversation.
    Conversation,
    /// A fork, or a rewind of the files.
    Workspace,
    /// The end of a turn. Between turns it always has its default.
    Turn,
}

/// Implement this with [`slot!`].
pub trait Slot: Clone + Debug + Default + PartialEq + Send + Sync + 'static {
    const LIFETIME: Lifetime;

    fn initial() -> &'static Self;
}

/// `slot!(Recent, Turn)` makes `state.get::<Recent>()` work, and resets it with every turn.
macro_rules! slot {
    ($type:ty, $lifetime:ident) => {
        impl $crate::core::slots::Slot for $type {
            const LIFETIME: $crate::core::slots::Lifetime =
                $crate::core::slots::Lifetime::$lifetime;

            fn initial() -> &'static Self {
                static INITIAL: std::sync::LazyLock<$type> =
                    std::sync::LazyLock::new(Default::default);
                &INITIAL
            }
        }
    };
}
pub(crate) use slot;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slots(Vec<(Lifetime, Box<dyn Value>)>);

impl Slots {
    pub fn get<T: Slot>(&self) -> &T {
        let mut values = self.0.iter().map(|(_, value)| value.as_ref() as &dyn Any);
        values.find_map(<dyn Any>::downcast_ref).unwrap_or_else(|| T::initial())
    }

    pub fn get_mut<T: Slot>(&mut self) -> &mut T {
        let found = self.0.iter().position(|(_, value)| (value.as_ref() as &dyn Any).is::<T>());
        let index = found.unwrap_or_else(|| {
            self.0.push((T::LIFETIME, Box::new(T::default())));
            self.0.len() - 1
        });
        let value: &mut dyn Any = self.0[index].1.as_mut();
        value.downcast_mut().expect("the value at this index has this type")
    }

    pub fn reset(&mut self, ended: Lifetime) {
        self.0.retain(|(lifetime, _)| *lifetime != ended);
    }
}

/// A [`Slot`] with its type erased.
trait Value: Any + Debug + Send + Sync {
    fn duplicate(&self) -> Box<dyn Value>;
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Slot> Value for T {
    fn duplicate(&self) -> Box<dyn Value> {
        Box::new(self.clone())
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl Clone for Box<dyn Value> {
    fn clone(&self) -> Self {
        self.as_ref().duplicate()
    }
}

impl PartialEq for dyn Value {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}
