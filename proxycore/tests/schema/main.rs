//! Tests of the allow-list: what must hold of every table, and what each driver's lets through.

mod devx;
mod doorbells;
mod event_files;
mod gates;
mod request;
mod tables;
