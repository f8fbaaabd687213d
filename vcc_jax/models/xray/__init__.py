"""The chest X-ray methods that VCC-Net is compared with."""
