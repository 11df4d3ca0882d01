//! The local wall clock. Leases use the database's clock instead, since replicas' clocks may
//! differ.

use std::time::SystemTime;

use berth_machine::Time;

pub fn now() -> Time {
    prost_types::Timestamp::from(SystemTime::now()).into()
}
