"""An exported model, which needs neither TorchRec nor FBGEMM."""
