//! Scenario tests of the core: what every session does, whichever features it uses.

mod calls;
mod cells;
mod client_tools;
mod history;
mod limits;
mod model;
mod outages;
mod progress;
mod terminals;
mod turns;
mod updates;
mod workspace;
