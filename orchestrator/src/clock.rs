//! This machine's time. Leases go by the database's clock instead.

use std::time::SystemTime;

use berth_machine::Time;

pub fn now() -> Time {
    prost_types::Timestamp::from(SystemTime::now()).into()
}
