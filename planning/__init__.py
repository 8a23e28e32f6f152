"""What does a program cost?"""
