"""The process around the library: threads, forks, instruction sets and scarce resources."""
