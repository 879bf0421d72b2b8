"""The exchange without servers, on which workers average their models in pairs."""
