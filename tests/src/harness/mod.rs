//! Runs the built binaries, and what they depend on, as a user would.

mod certificates;
mod docker;
mod launch;
mod port;
mod postgres;
mod process;
mod programs;
mod proxy;
mod s3;
mod sandbox;
mod service;
mod wait;

pub use nix::sys::signal::Signal;

pub use self::{
    certificates::Certificates,
    docker::{docker, docker_socket, remove_instance, unique_name},
    launch::Launch,
    port::Port,
    postgres::Postgres,
    process::Process,
    programs::{binary, command, isolated, repository, run, tool},
    proxy::Proxy,
    s3::S3,
    sandbox::{Sandbox, reason},
    service::{Service, health},
    wait::{WAIT_TIMEOUT, eventually},
};
